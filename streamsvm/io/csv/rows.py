"""A CSV file's cells as text. Python decompresses and decodes the file, and DuckDB parses it from a pipe."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from typing import IO, Any, NamedTuple

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.locations import Location
from streamsvm.io.options import ReadOptions
from streamsvm.io.parsed import DECOMPRESSION_ERRORS, open_decompressed
from streamsvm.io.table import check_column_count
from streamsvm.io.text_parsing import parse_unambiguous_text
from streamsvm.io.type_inference import NUMBER_LIKE
from streamsvm.model.schema import TIMESTAMP

_BLOCK_CELLS = 1 << 18
_READ_CHARACTERS = 1 << 18
_SAMPLE_LINES = 100
_SETTINGS = {"threads": 1, "temp_directory": "", "autoinstall_known_extensions": False}
# Left to guess, DuckDB takes apostrophes for quotes and rows that begin with # for comments.
_FIXED_OPTIONS = """quote='"', comment='', header=false, buffer_size=4194304, max_line_size=4194304"""
_COMMENT_OR_BLANK = re.compile(r"#(?! of )\s|```| *$")


class MalformedCsvError(ValueError):
    """The cells cannot be split, at least with this escape character."""


class Dialect(NamedTuple):
    delimiter: str
    preamble_length: int  # in lines
    width: int


class PreambleLine(NamedTuple):
    """A line before the table: a comment, or a line with another number of cells."""

    text: str
    cells: list[str]


@contextmanager
def open_rows(
    location: Location, options: ReadOptions, escape: str
) -> Iterator[tuple[Dialect, list[PreambleLine], Iterator[list[Any]]]]:
    """Yield the dialect, the preamble, and an iterator over blocks of Arrow string columns."""
    name = location.name
    duckdb, pa = import_optional("duckdb", "Reading CSV"), import_optional("pyarrow", "Reading CSV")
    try:
        with open_decompressed(location) as stream, duckdb.connect(config=_SETTINGS) as connection:
            file = io.TextIOWrapper(stream, options.encoding)
            connection.execute("SET enable_progress_bar = false")
            lines = _read_sample(file)
            dialect = _detect_dialect(connection, lines, options.delimiter, escape, name)
            check_column_count(dialect.width - 2)
            delimiter, preamble_length, width = dialect
            preamble = [_split_line(line, delimiter) for line in lines[:preamble_length] if line.strip()]
            blocks = chain(["".join(lines[preamble_length:])], iter(lambda: _read_lines(file), ""))
            placeholders = ["-\n" * preamble_length]  # they keep the line numbers in error messages right
            columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(width))
            with _open_pipe(chain(placeholders, (_clean_lines(block, dialect) for block in blocks))) as pipe:
                relation = connection.sql(
                    f"FROM read_csv('{pipe}', {_FIXED_OPTIONS}, strict_mode=true, auto_detect=false, new_line='\\n', "
                    f"delim={_quote_string(delimiter)}, escape='{escape}', skip={preamble_length}, "
                    f"columns={{{columns}}})"
                )
                try:
                    with relation.to_arrow_reader(max(256, _BLOCK_CELLS // width)) as reader:
                        yield dialect, preamble, (batch.columns for batch in reader)
                finally:
                    connection.close()  # closes DuckDB's end of the pipe, which unblocks the writer
    except UnicodeError as error:
        raise ValueError(
            f"{name} is not in the encoding {options.encoding!r}: save it as UTF-8, or pass its codec as encoding=, "
            "such as 'cp1252' or 'utf-16'"
        ) from error
    except (duckdb.Error, pa.ArrowException, OSError, csv.Error, *DECOMPRESSION_ERRORS) as error:
        if getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).partition("Possible")[0].split())  # without advice on DuckDB's own options
        cause = cause if len(cause) < 400 else f"{cause[:250]} ... {cause[-100:]}"
        raise MalformedCsvError(f"{name} cannot be read as CSV: {cause}") from error
    finally:
        pa.default_memory_pool().release_unused()


@contextmanager
def _open_pipe(blocks: Iterable[str]) -> Iterator[str]:
    """Yield a path from which `blocks` can be read as UTF-8. An error in `blocks` is raised on exit."""
    read_descriptor, write_descriptor = os.pipe()

    def write_blocks() -> None:
        with suppress(BrokenPipeError), open(write_descriptor, "w", encoding="utf-8") as pipe:
            pipe.writelines(blocks)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(write_blocks)
        try:
            yield f"/dev/fd/{read_descriptor}"
        finally:
            os.close(read_descriptor)
            future.result()


def _read_lines(file: IO) -> str:
    return file.read(_READ_CHARACTERS) + file.readline()


def _read_sample(file: IO) -> list[str]:
    lines = file.readlines(_READ_CHARACTERS // 4)
    quote_count, max_length = sum(line.count('"') for line in lines), len(lines) + 10 * _SAMPLE_LINES
    # An odd number of quotes suggests that the sample ends inside a cell.
    while (len(lines) < _SAMPLE_LINES or (quote_count % 2 and len(lines) < max_length)) and (line := file.readline()):
        lines.append(line)
        quote_count += line.count('"')
    if lines and "\0" in lines[0]:
        raise UnicodeError  # UTF-16 without a byte-order mark is valid UTF-8
    return [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else []


def _clean_lines(block: str, dialect: Dialect) -> str:
    """Collapse whitespace delimiters, and normalise the lines without values, which strict mode would reject."""
    block = block.removesuffix("```\n")  # the end of a Markdown code block
    if dialect.delimiter == " ":
        return "\n".join(" ".join(line.split()) for line in block.split("\n"))
    empty_row = "\n" + dialect.delimiter * (dialect.width - 1)
    pattern = rf"\n[ {re.escape(dialect.delimiter)}]+(?=\n|\Z)"
    return re.sub(pattern, lambda match: empty_row if dialect.delimiter in match[0] else "\n", "\n" + block)[1:]


def _split_line(line: str, delimiter: str) -> PreambleLine:
    text = line.removeprefix("#").strip()
    cells = next(csv.reader([text], delimiter=delimiter[0], skipinitialspace=True))
    return PreambleLine(line, [cell.strip() for cell in cells])


def _detect_dialect(connection: Any, lines: list[str], delimiter: str | None, escape: str, name: str) -> Dialect:
    comment_count = len(list(takewhile(_COMMENT_OR_BLANK.match, lines)))
    if not (rows := [line for line in lines[comment_count:] if line.strip()]):
        raise ValueError(f"{name} is empty")
    sample = "".join(line if line.strip(" \n") else "\n" for line in lines[comment_count:])

    def sniff_dialect(delimiter: str | None) -> Dialect:
        text = _clean_lines(sample, Dialect(" ", 0, 0)) if delimiter == " " else sample
        return _run_sniffer(connection, text, delimiter, escape)

    dialect = sniff_dialect(" " if delimiter == r"\s+" else delimiter)
    if delimiter is None and dialect.delimiter == ",":
        # DuckDB prefers the delimiter that gives more columns, which can be a decimal comma.
        for candidate in ";\t":
            if all(candidate in row for row in rows) and (other := sniff_dialect(candidate)).width > 1:
                dialect = other
    if delimiter is None and dialect.width == 1:
        if 2 * sum(bool(re.search("[,;|]", re.sub('"[^"]*"', "", row))) for row in rows) > len(rows):
            raise csv.Error("it has an unclosed quote, or rows that no delimiter splits evenly: see delimiter=")
        with suppress(ValueError):
            parse_unambiguous_text(rows[-1].strip(), TIMESTAMP)  # its spaces are not delimiters
            return dialect._replace(preamble_length=dialect.preamble_length + comment_count)
        token_lists = [row.split() for row in rows]
        if len(token_lists[0]) > 1 and all(any(map(NUMBER_LIKE.fullmatch, tokens)) for tokens in token_lists[1:]):
            other = sniff_dialect(" ")
            dialect = other if 2 * sum(len(tokens) > 1 for tokens in token_lists) > len(rows) else dialect
    return dialect._replace(preamble_length=dialect.preamble_length + comment_count)


def _run_sniffer(connection: Any, sample: str, delimiter: str | None, escape: str) -> Dialect:
    """DuckDB skips a title only if strict, and a malformed row only if lenient. The wider result is right."""
    options = f"{_FIXED_OPTIONS}, escape='{escape}', all_varchar=true"
    options += f", delim={_quote_string(delimiter)}" if delimiter else ""
    dialects = []
    for mode in ("strict_mode=true", "strict_mode=false, ignore_errors=true"):
        with suppress(import_optional("duckdb").InvalidInputException), _open_pipe([sample]) as pipe:
            query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv('{pipe}', {options}, {mode})"
            dialects += [Dialect(*row) for row in connection.execute(query).fetchall()]
    if not dialects:
        raise csv.Error("it has an unclosed quote, or mixed delimiters")
    dialect = max(dialects, key=lambda dialect: dialect.width)
    return dialect._replace(delimiter=delimiter or dialect.delimiter)


def _quote_string(text: str) -> str:
    """Return `text` as an SQL literal. Bound parameters would make DuckDB import pandas."""
    return "'" + text.replace("'", "''") + "'"
