"""Which FFN rank holds which experts."""

from afdserve.errors import ConfigError


def shard_experts(shard: int, shards: int, experts: int) -> range:
    """The experts of every layer that `shard` holds. Shard sizes differ by at most one."""
    if shards > experts:
        raise ConfigError(
            f"{shards} FFN ranks are more than the model's {experts} experts. "
            f"Use at most {experts}, or add replicas with --ffn-replicas."
        )
    return range(shard * experts // shards, (shard + 1) * experts // shards)


def shard_of_rank(rank: int, shards: int) -> int:
    """Ranks beyond the first `shards` are replicas, in the same order."""
    return rank % shards
