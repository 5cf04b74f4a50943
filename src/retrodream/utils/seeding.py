"""Seeds derived from where they are used, so that a resumed run repeats the same random streams."""

import hashlib

EVALUATION_SEED_LIMIT = 1 << 30  # evaluation uses the seeds below this, training those above


def derive_seed(*key: object) -> int:
    """Hash a key such as (run seed, "vision", iteration, update). Stored runs depend on each key's spelling."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=7).digest())


def derive_evaluation_seed(*key: object) -> int:
    return derive_seed(*key) % EVALUATION_SEED_LIMIT


def derive_training_seed(*key: object) -> int:
    return EVALUATION_SEED_LIMIT + derive_seed(*key) % EVALUATION_SEED_LIMIT
