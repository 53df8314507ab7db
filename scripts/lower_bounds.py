"""Print the lower bounds in pyproject.toml as exact pins for pip, those of the extras for users included."""

import re
import tomllib
from pathlib import Path

EXTRAS = ("dask", "explain")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
optional = [requirement for extra in EXTRAS for requirement in project["optional-dependencies"][extra]]
bounds = {}
for requirement in [*project["dependencies"], *optional]:
    name = re.match(r"[\w.-]+", requirement)[0]
    if bound := re.search(r">=\s*([\w.]+)", requirement):
        bounds[name] = bound[1]
    elif name not in bounds:
        raise SystemExit(f"{requirement} has no lower bound. Give it one in pyproject.toml, with >=.")
print("\n".join(f"{name}=={bound}" for name, bound in bounds.items()))
