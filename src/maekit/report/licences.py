"""The licence, as the Hub wants it in a card's metadata."""

import difflib
import re

from maekit.common.errors import require
from maekit.models.spec import ModelSpec

_HUB_IDS = """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m bsd
    bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
    cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0
    cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
    creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 gemma gfdl gpl gpl-2.0
    gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openrail
    openrail++ osl-3.0 pddl postgresql unknown unlicense wtfpl zlib
"""


def licence_metadata(asked: str | None, link: str | None, spec: ModelSpec) -> dict[str, str]:
    """A licence that is not on the Hub's list goes as `other`, with its name and a link."""
    name, known = str(asked or spec.license or "").lower(), _HUB_IDS.split()
    require(name or not link, "--license_link needs the licence's name, in --license.")
    if not name or name in known:
        return {"license": name}
    if not asked and spec.base_model:
        link = link or f"https://huggingface.co/{spec.base_model}"
    nearest = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
    require(
        link,
        f"The Hub does not know the licence {name!r}.{nearest} For one of your own, give its name in --license and "
        "its address in --license_link.",
    )
    return {"license": "other", "license_name": re.sub(r"[^a-z0-9.]+", "-", name), "license_link": str(link)}
