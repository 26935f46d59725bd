"""The files that a command line names: which to read, and which may be written."""

import argparse
import stat
from collections import Counter
from collections.abc import Sequence
from os.path import realpath
from pathlib import Path

from qnn import images
from qnn.cli.result import tell
from qnn.formats.atomic import check_writable
from qnn.formats.reading import read_graph
from qnn.graph.ir import Graph
from qnn.model import Model


def read_model(options: argparse.Namespace) -> Graph:
    names = "carry_state", "init_net", "seed", "signature"
    return read_graph(options.model, **{name: getattr(options, name) for name in names})


def load_model(options: argparse.Namespace) -> Model:
    return Model(read_model(options), options.threads)


def is_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def find_files(paths: Sequence[Path]) -> tuple[dict[Path, Path], list[OSError]]:
    """Replace folders by their images and arrays. Map each file to its name below its folder.

    Return the errors of what could not be reached too.
    """
    files, errors = {}, list[OSError]()
    for path in paths:
        try:
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except PermissionError as error:  # A mistyped name still stops the command before any work.
            errors.append(error)
            continue
        if not is_folder:
            files[path] = Path(path.name)
            continue
        earlier_errors, found = len(errors), images.files_in(path, errors.append)
        usable = {f for f in found if images.is_image(f) or is_array(f)}
        if not usable and len(errors) == earlier_errors:
            raise ValueError(f"{path} holds no images and no .npy or .npz files")
        if strays := [file for file in found if file not in usable]:
            tell(f"skipped {len(strays)} file(s), neither images nor arrays, such as {strays[0]}")
        files.update((file, file.relative_to(path)) for file in found if file in usable)
    return files, errors


def check_target(target: Path, suffixes: Sequence[str], model: Path) -> None:
    """Refuse now a file whose writing would fail, or do harm, after the work."""
    if target.suffix.lower() not in suffixes:
        raise ValueError(f"the name of {target} must end in {' or '.join(suffixes)}")
    check_writable(target)
    if target.exists() and target.samefile(model):
        raise ValueError(f"{target} is the model being read: name another output")


def output_files(files: dict[Path, Path], folder: Path, outputs: int) -> dict[Path, Path]:
    """Name a file for each input's outputs, so that none replaces an input or another's."""
    suffix = ".npy" if outputs == 1 else ".npz"
    if folder.suffix.lower() in (".npy", ".npz"):
        raise ValueError(f"--output names a folder, which gets a file for each input; got {folder}")
    targets = {path: folder / f"{name}.out{suffix}" for path, name in files.items()}
    uses = Counter([*map(realpath, targets.values()), *set(map(realpath, files))])
    for path, target in targets.items():
        if uses[realpath(target)] > 1:
            raise ValueError(f"the outputs of {path} would overwrite {target}, an input or output")
    return targets
