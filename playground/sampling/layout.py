"""Array layouts that the engine shares with the sampling kernels, as compile-time constants."""

MAX_MEMBERS = 16  # The maximum number of models in a blend.
# The repetition penalty's range in tokens. Beyond it, the penalty is below float32 precision.
PENALTY_RANGE = 256
RECENT_TOKENS = 256  # The number of preceding tokens that an n-gram lookup reads.
VOCAB_ALIGNMENT = 64  # Each logits or bias row is padded to a multiple of this many entries.
MASKED_LOGIT = -1e30  # The logit of the padding entries.
# Column indexes of a logprob table, which has one row for the token and one per alternative: the
# token id, the blend's logprob, the fraction of that probability from recall, and each member's
# logprob.
ID, LOGPROB, RECALLED, FIRST_MEMBER = range(4)


def pad_vocab_size(vocab_size: int) -> int:
    return -(-vocab_size // VOCAB_ALIGNMENT) * VOCAB_ALIGNMENT
