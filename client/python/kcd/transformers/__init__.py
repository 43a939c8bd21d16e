"""Importing this lets transformers' models take attn_implementation="kcd"."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._batching import batch_continuously
from ._loading import check_models_at_load
from ._mask import NAME, make_mask
from ._packing import find_documents_despite_a_cache

__all__: list[str] = []

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
check_models_at_load()
batch_continuously()
find_documents_despite_a_cache()
