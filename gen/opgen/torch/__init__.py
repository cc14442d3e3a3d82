"""PyTorch modules on opgen's kernels. Ops themselves take tensors without this import."""

from opgen.torch.collection import EmbeddingBagCollection
from opgen.torch.modules import Embedding, EmbeddingBag, accelerate
from opgen.torch.traced import opcheck

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "accelerate", "opcheck"]
