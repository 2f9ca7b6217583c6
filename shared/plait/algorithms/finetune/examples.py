"""A site's texts or images with their classes, read a batch at a time."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from plait import Task
from plait.algorithms.finetune.params import FinetuneParams
from plait.arrays import Mask
from plait.errors import DataError
from plait.federation import FederatedTable, count_levels, level_name, lookalike_warning

Rows = NDArray[np.intp]

_PATTERNS = [f"*.{end}" for end in ("png", "jpg", "jpeg", "bmp", "gif", "tif", "tiff", "webp")]
# Pillow has other readers, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")


class Examples:
    """Collective. `labels` index `classes`, which a resumed job takes from its checkpoint."""

    def __init__(self, task: Task, params: FinetuneParams, classes: list[str] | None) -> None:
        self._params, data = params, task.data.where(params.where)
        self._has_images = params.task == "image_classification"
        if self._has_images:
            data = data.matching(*_PATTERNS)
            self._files = data.files()
            self._count = len(self._files)
        else:
            self._records = data.records([params.text])
            self._count = len(self._records)
        self._check()
        self.classes: list[str] = []
        self.labels = np.empty(0, np.intp)
        if params.task != "causal_lm":
            self._read_labels(data, classes)
        self._seed = [task.seed, zlib.crc32(data.site.encode())]
        self.is_held = self._hold_out(data.people.codes, data.policy.min_rows)
        self.training, self.validation = np.flatnonzero(~self.is_held), np.flatnonzero(self.is_held)

    def _place(self, row: int) -> str:
        return self._files[row].where if self._has_images else self._records.place(row)

    def _check(self) -> None:
        """Look at every row now, and not after hours of training."""
        for row in range(self._count):
            if self._has_images:
                with self._image(row) as image:
                    image.verify()
            elif not isinstance(self._records[row][self._params.text], str):
                raise DataError(
                    f"{self._place(row)}: {self._params.text!r} is missing or is not text; "
                    "`where` can skip rows"
                )

    def _read_labels(self, data: FederatedTable, classes: list[str] | None) -> None:
        name = self._params.label_column
        column = data.frame([name]).to_series()
        if column.has_nulls():
            place = self._place(int(column.is_null().arg_true()[0]))
            raise DataError(f"{place}: {name!r} is missing; `where` can skip rows")
        counts, people = {name: count_levels(column)}, {name: data.people.by_level(column)}
        levels = list(data.union(counts, people)[name])
        is_boolean = data.columns.types([name])[name] == "boolean"
        names = {level: level_name(bool(level) if is_boolean else level) for level in levels}
        self.classes = classes or list(names.values())
        if len(self.classes) < 2:
            what = "images" if self._has_images else "rows"
            raise DataError(f"the {what} in use have fewer than 2 classes in {name!r}")
        if new := [level for level in names.values() if level not in self.classes]:
            raise DataError(f"{name!r} now has the class {new[0]!r}, which the model began without")
        if warning := lookalike_warning(name, levels):
            data.warn(warning)
        positions = {level: self.classes.index(written) for level, written in names.items()}
        self.labels = np.array([positions[level] for level in column], np.intp)

    def _hold_out(self, people: NDArray[Any] | None, fewest: int) -> Mask:
        """A person's rows go to one side. A site holds out `fewest` people at least, or none."""
        people = np.arange(self._count) if people is None else people
        distinct = np.random.default_rng(self._seed).permutation(np.unique(people))
        held = round(self._params.validation * len(distinct))
        if self._params.validation:
            held = max(held, fewest) if len(distinct) >= 2 * fewest else 0
        return np.isin(people, distinct[:held])

    def batches(self, round: int) -> Iterator[Rows]:
        """A round's rows. A pass over the site's rows has its own order, and may span rounds."""
        count, steps = len(self.training), self._params.local_steps
        size = min(self._params.batch_size, count)
        order, in_order = self.training, -1
        for step in range(round * steps, (round + 1) * steps):
            epoch, batch = divmod(step, count // size)
            if epoch != in_order:
                rng = np.random.default_rng([*self._seed, epoch + 1])
                order, in_order = rng.permutation(self.training), epoch
            yield order[batch * size : (batch + 1) * size]

    def inputs(self, rows: Sequence[int] | Rows) -> list[Any]:
        """Texts, or images in RGB."""
        if not self._has_images:
            return [self._records[row][self._params.text] for row in rows]
        return list(map(self._rgb, rows))

    def _rgb(self, row: int) -> Image.Image:
        with self._image(row) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # `convert` would cut off all values above 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")

    @contextmanager
    def _image(self, row: int) -> Iterator[Image.Image]:
        file = self._files[row]
        content = file.open()
        try:
            with Image.open(content, formats=_FORMATS) as image:
                is_unscaled = image.mode in ("I", "F")
                if not is_unscaled:
                    yield image
        except MemoryError:
            raise
        except Exception:  # Each of Pillow's readers has its own errors.
            raise DataError(f"{file.where}: not an image, or damaged, or too large") from None
        if is_unscaled:
            raise DataError(f"{file.where}: 32-bit pixels have no known range; save 8 or 16 bits")
