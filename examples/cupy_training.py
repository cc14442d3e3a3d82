"""Trains a bag-of-words classifier with CuPy and opgen alone. Without a GPU it runs on NumPy."""

import numpy as np

import opgen
from opgen.ops import cross_entropy, embedding_bag

try:
    import cupy as xp

    xp.zeros(1)
except (ImportError, RuntimeError):
    xp = np

WORDS, CLASSES, BATCH, LENGTH, STEPS, LEARNING_RATE = 2000, 8, 512, 12, 100, 1000.0

rng = np.random.default_rng(0)
logits_of_word = xp.zeros((WORDS, CLASSES), np.float32)
one = xp.ones((), np.float32)

with opgen.deferred_checks():
    for step in range(STEPS + 1):
        # Half of a text's words are typical of its class, which is then their remainder.
        labels, words = rng.integers(CLASSES, size=BATCH), rng.integers(WORDS, size=(BATCH, LENGTH))
        words = np.where(rng.random(words.shape) < 0.5, words - words % CLASSES + labels[:, None], words)

        logits, to_table = opgen.vjp(embedding_bag, logits_of_word, xp.asarray(words), mode="mean")
        loss, to_logits = opgen.vjp(cross_entropy, logits, xp.asarray(labels))
        # Adding the scaled gradient into the table itself is a step of SGD on just the rows that were used.
        to_table(to_logits(one)["logits"], into={"weight": logits_of_word}, scale=-LEARNING_RATE)
        if step % 20 == 0:
            print(f"step {step:3}: loss {float(loss):.4f}")
