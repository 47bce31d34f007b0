"""The `--source` settings."""

from dataclasses import dataclass, field

from maekit.common.errors import require
from maekit.common.settings import EXECUTION, LOCATION

FOLDERS = "folders"  # as --source.labels


@dataclass(frozen=True)
class SourceOptions:
    """How sources are read. Most need none of this."""

    image_field: str | None = None
    """The column, or tar member extension, that holds the image. Without a header, the column's number."""
    label_field: str | None = None
    """The column, tar member extension or JSON key that holds the label. Columns of zeros and ones go as a,b,c."""
    label_separator: str | None = None
    """Splits one label cell into several labels, for multi-label data. `none` keeps each cell whole."""
    class_names: str | None = field(default=None, metadata=LOCATION)
    """A file that names the classes: one name per line for labels that are indices, or an id and a name per line."""
    cache_gb: float = field(default=50.0, metadata=EXECUTION)
    """Disk space for remote and compressed shards."""
    open_shards: int | None = None
    """How many shards a batch draws from. By default up to 32."""
    labels: str | None = field(default=None, metadata=LOCATION)
    """Where a folder's labels come from, if that is not clear: a table's path, or `folders` for the top folders."""
    splits: bool = field(default=True, metadata=LOCATION)
    """Find splits in the names of folders and files, and in columns. With false, all images are one split."""
    group_field: str | None = None
    """The column or JSON key of a group, such as a patient, whose images must stay on one side of any split."""

    def __post_init__(self) -> None:
        require(self.cache_gb > 0, "--source.cache_gb must be positive.")
        require(self.open_shards is None or self.open_shards > 0, "--source.open_shards must be positive.")

    @property
    def separator(self) -> str | None:
        return None if self.label_separator == "none" else self.label_separator

    @property
    def fields(self) -> tuple[str | None, ...]:
        """The options that change what a scan of a tar finds."""
        group = (self.group_field,) if self.group_field else ()
        return self.image_field, self.label_field, self.label_separator, *group
