"""Makes a build folder importable: links the package's sources in, and lists its entry points.

Usage: link_package.py FOLDER VERSION
"""

import sys
import tomllib
from pathlib import Path

root = Path(__file__).resolve().parent.parent
folder, version = Path(sys.argv[1]), sys.argv[2]
project = tomllib.loads((root / "pyproject.toml").read_text())

for path in project["tool"]["scikit-build"]["wheel"]["packages"]:
    package = folder / Path(path).name
    package.mkdir(exist_ok=True)
    for link in package.iterdir():
        if link.is_symlink() and not link.exists():
            link.unlink()
    for source in (root / path).glob("*"):
        if source.name != "__pycache__" and not (package / source.name).exists():
            (package / source.name).symlink_to(source)

groups = project["project"]["entry-points"]
info = folder / "manyworld.dist-info"
info.mkdir(exist_ok=True)
(info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: manyworld\nVersion: {version}\n")
(info / "entry_points.txt").write_text(
    "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in groups.items()
    )
)
