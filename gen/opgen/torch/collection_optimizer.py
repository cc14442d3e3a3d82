"""A collection's steps, behind the interface of PyTorch's optimizers."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opgen.torch.batches import Batch

if TYPE_CHECKING:
    from opgen.torch.collection import EmbeddingBagCollection

MOST_PASSES = 1024


class Pass(NamedTuple):
    """A forward pass, as the step needs it."""

    batches: list[Batch]  # by stack
    bags_by_rank: list[int]
    errors_before: int | None  # how many this thread had met, if the pass's own checks may still be to come


class CollectionOptimizer(torch.optim.Optimizer):
    """Its one parameter group holds the scalars of the optimizer's spec, so schedulers work on it."""

    # Makes a `GradScaler` announce itself, where it would otherwise fail without saying why.
    _step_supports_amp_scaling = True

    def __init__(self, collection: "EmbeddingBagCollection", settings: dict[str, Any]) -> None:
        super().__init__([collection.anchor], settings)
        self.collection, self.setting_names = collection, tuple(settings)
        self.waiting: list[tuple[Pass, Tensor, int]] = []

    def __getstate__(self) -> dict[str, Any]:
        own = {"collection": self.collection, "setting_names": self.setting_names, "waiting": []}
        return {**super().__getstate__(), **own}

    def keep(self, made: Pass, dy: Tensor) -> None:
        if len(self.waiting) == MOST_PASSES:
            raise RuntimeError(
                f"{MOST_PASSES} backward passes are waiting; only `collection.optimizer.step()` applies them"
            )
        self.waiting.append((made, dy.detach() if dy.requires_grad else dy, dy._version))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.waiting.clear()

    def step(self, closure: Callable[[], Any] | None = None, *, scaler: torch.amp.GradScaler | None = None) -> Any:
        """Applies, as one gradient, all backward passes since the last step.

        With a `scaler`, this does what `scaler.step` does for other optimizers.
        """
        if vars(self).pop("found_inf", None) is not None:
            raise RuntimeError("call `collection.optimizer.step(scaler=scaler)` in place of `scaler.step`")
        loss = torch.enable_grad()(closure)() if closure else None
        waiting, self.waiting = self.waiting, []
        if any(dy._version != version for _, dy, version in waiting):
            raise RuntimeError(
                "the gradient of a collection's result was changed in place, so this step is dropped; "
                "give `backward` a clone of a tensor that you reuse"
            )
        if waiting:
            passes = [made for made, _, _ in waiting]
            gradients = self.collection._gradients(passes, [dy for _, dy, _ in waiting])
            if math.isfinite(scale := self._unscaling(scaler, gradients) if scaler else 1):
                settings = {name: self.param_groups[0][name] for name in self.setting_names}
                self.collection._update(passes, gradients, scale, settings)
        return loss

    def _unscaling(self, scaler: torch.amp.GradScaler, gradients: list[Tensor]) -> float:
        """What the scaler makes of a gradient of 1, or of infinity if these have overflowed."""
        anchor = self.collection.anchor
        anchor.grad = torch.full_like(anchor, 1 if all(each.isfinite().all() for each in gradients) else math.inf)
        scaler.unscale_(self)
        scale, anchor.grad = anchor.grad.item(), None
        return scale
