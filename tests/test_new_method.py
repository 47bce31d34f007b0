import re
import shutil

from processes import ROOT, command, succeed
from samples import train

from maekit.training.run_folder import RunFolder


def test_the_example_in_the_docs_is_one_file_one_recipe_and_one_line(colours, tmp_path):
    section = (ROOT / "docs/architecture.md").read_text().partition("## Add a method")[2]
    method, recipe, line = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    package = shutil.copytree(ROOT / "src/maekit", tmp_path / "src/maekit")
    (package / "pretrain/rotation.py").write_text(method)
    (tmp_path / "configs/rotation").mkdir(parents=True)
    (tmp_path / "configs/rotation/digits.yaml").write_text(recipe)
    table = package / "__init__.py"
    table.write_text(table.read_text().replace("COMMANDS = {\n", f"COMMANDS = {{\n    {line}"))

    succeed(command("python", "-m", "maekit", "rotation", cwd=tmp_path, PYTHONPATH=str(tmp_path / "src")))
    run = RunFolder(tmp_path / "runs/rotation")
    assert run.metrics()[-1]["loss"] < 0.6 * run.metrics()[0]["loss"] and run.report.exists()
    assert train("classify", colours, tmp_path / "tuned", init=run).model.exists()
