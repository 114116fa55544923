"""Reading rows in chunks from files and from memory."""

from streamsvm.io.chunk import Chunk
from streamsvm.io.opening import convert_to_source, open_source
from streamsvm.io.roles import ModelInputs
from streamsvm.io.source import Source
from streamsvm.model.schema import Schema

__all__ = ["Chunk", "ModelInputs", "Schema", "Source", "convert_to_source", "open_source"]
