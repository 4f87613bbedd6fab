"""Parquet files of images as Hugging Face writes them: a column of encoded images and a column of labels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spikeproof.data.formats.limits import (
    MAX_MEMBERS,
    MAX_UNPACKED_BYTES,
    check_expansion,
    check_limit,
    reading,
)
from spikeproof.errors import InputError, needed

LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target", "category", "y")
ROWS_PER_READ = 64


class ParquetImages:
    def __init__(self, path: Path) -> None:
        parquet = needed("pyarrow.parquet", "parquet", f"{path} is parquet")
        self.path = path
        with reading(path):
            # Buffered reads keep a large row group from being loaded whole.
            self.file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            footer = self.file.metadata
            check_limit(footer.num_rows, MAX_MEMBERS, "rows", path)
            unpacked = sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
            check_expansion(unpacked, path.stat().st_size, MAX_UNPACKED_BYTES, path)
            self.image_column, self.label_column = self._columns()

    def labels(self) -> list[Any]:
        with reading(self.path):
            return self.file.read([self.label_column], use_threads=False).column(0).to_pylist()

    def class_names(self) -> list[str] | None:
        with reading(self.path):
            described = json.loads((self.file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = described.get("info", {}).get("features", {}).get(self.label_column, {}).get("names")
            return [str(name) for name in names] if names else None

    def images(self) -> Iterator[bytes]:
        """Each row's encoded image, which is empty if the row has none."""
        with reading(self.path):
            for batch in self.file.iter_batches(
                ROWS_PER_READ, columns=[self.image_column], use_threads=False
            ):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def _columns(self) -> tuple[str, str]:
        schema = self.file.schema_arrow
        images = [
            field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)
        ]
        labels = [name for wanted in LABEL_COLUMNS for name in schema.names if name.lower() == wanted]
        if len(images) != 1 or not labels:
            raise InputError(
                f"{self.path} has the columns {', '.join(schema.names)}. "
                "Expected one column of encoded images, and one named label."
            )
        return images[0], labels[0]
