"""The generated click log, of any length and width."""

from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np


@dataclass(frozen=True)
class ClickLog:
    """Counts `I0`, ... and hashed ids `C0`, ..., as in Criteo's log. A third of the columns have missing values.

    Attributes:
        max_cardinality: The largest column's number of ids. The others' fall geometrically to ten.
    """

    counts: int = 13
    ids: int = 26
    max_cardinality: int = 30_000

    def write_csv(self, directory: Path, rows: int, first_row: int = 0) -> Path:
        """Returns a CSV file, alone in a subdirectory and written once. A row's values depend only on its number."""
        path = directory / f"log-{self.counts}-{self.ids}-{self.max_cardinality}-{first_row}-{rows}" / "clicks.csv"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            rows_query = f"SELECT {self._build_columns_sql()} FROM range({first_row}, {first_row + rows}) rows(row)"
            with duckdb.connect() as database:
                database.execute(f"COPY ({rows_query}) TO '{path}'")
        return path

    def _build_columns_sql(self) -> str:
        sizes = np.geomspace(10, self.max_cardinality, self.ids).astype(int)
        ids = [f"floor({size} * {_build_uniform_sql(i)} ** 2)" for i, size in enumerate(sizes)]
        values = {
            f"I{i}": f"floor(exp({1 + i % 13 / 2} * {_build_uniform_sql(1000 + i)}))::INTEGER"
            for i in range(self.counts)
        }
        values |= {f"C{i}": f"printf('x%07x', {id}::BIGINT * 2654435761 % 268435456)" for i, id in enumerate(ids)}
        columns = [
            f"if({_build_uniform_sql(2000 + index)} < {0.2 * (index % 3 == 1)}, NULL, {value}) AS {name}"
            for index, (name, value) in enumerate(values.items())
        ]
        logit = f"({' + '.join(f'sin({id})' for id in ids[:6])}) / 2 - 1.5"
        return ", ".join([*columns, f"({_build_uniform_sql(3000)} < 1 / (1 + exp(-({logit}))))::INTEGER AS label"])


def _build_uniform_sql(salt: int) -> str:
    """Returns SQL for a number from 0 to 1 that depends only on the row and `salt`."""
    return f"(hash(hash(row) + {salt}::HUGEINT) / 2 ** 64)"
