"""A Hugging Face `config.json`, read as the linear layers of its model."""

from tuner.shapes.formats.huggingface.reader import FORMAT

__all__ = ["FORMAT"]
