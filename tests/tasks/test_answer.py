import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadRequest

words = st.sampled_from(["Mary", "the", "the", "LONDON", "3.5", "café", "🙂", ".", ",", "\n", "a"])


@settings(max_examples=200)
@given(
    st.lists(st.lists(words, max_size=12), min_size=1, max_size=3),
    st.sampled_from(["austen", "lstm", "txl_holmes"]),
)
def test_answer_is_a_context_span_for_any_model(served, contexts, name):
    contexts = [" ".join([*context, "home"]) for context in contexts]
    questions = [{"question": "Where?", "context": context} for context in contexts]
    reply = served.call("qa", {"input": questions, "model_name": name})
    for context, answer in zip(contexts, reply.output, strict=True):
        assert answer.answer == context[answer.start : answer.end] != ""
        assert 0 < answer.score <= 1
        assert served.answer("Where?", context, name) == answer


def test_empty_context_is_rejected(served):
    with pytest.raises(BadRequest, match="context is empty"):
        served.answer("Where?", " ")
