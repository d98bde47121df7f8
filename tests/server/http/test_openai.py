import json

import openai
import pytest
import requests

from tests.references import SCORES

ROW = SCORES["lstm_austen"][0]
MIKUPAD = {
    "model": "",
    "stream": True,
    "max_tokens": 1024,
    "logprobs": 10,
    "temperature": 0.7,
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1.1,
    "repetition_penalty_range": 256,
    "penalize_nl": False,
    "ban_eos_token": False,
    "prompt": "it was ",
}


@pytest.fixture
def client(reference_server):
    with openai.OpenAI(base_url=f"{reference_server.url}/v1", api_key="none") as connected:
        yield connected


@pytest.fixture
def create_completion(client):
    return lambda **options: client.completions.create(**{"model": "lstm_austen", **options})


def test_models_are_listed_and_retrievable(client):
    assert [model.id for model in client.models.list()][:2] == ["lstm_austen", "lstm_holmes"]
    assert client.models.retrieve("lstm").id == "lstm"


def test_defaults_match_openai(create_completion, fast):
    reply = create_completion(prompt="it was", seed=1)
    expected = fast.generate("it was", seed=1, n=16, temp=1, repetition_penalty=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (2, 18)


def test_stream_matches_non_streaming_response(create_completion):
    options = {"prompt": ["it was", "so"], "n": 2, "seed": 1, "stop": [" of the"], "logprobs": 2}
    whole = create_completion(max_tokens=200, **options)
    *chunks, last = create_completion(
        max_tokens=200, stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.usage == whole.usage
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [
            p for part in parts for p in part.logprobs.token_logprobs
        ] == choice.logprobs.token_logprobs
        assert parts[-1].finish_reason == choice.finish_reason
    assert "stop" in {choice.finish_reason for choice in whole.choices}


@pytest.mark.parametrize(
    "prompt", [ROW["text"], ROW["ids"], [ROW["ids"]]], ids=["text", "ids", "lists"]
)
def test_echo_with_no_tokens_scores_the_prompt(create_completion, prompt):
    (choice,) = create_completion(prompt=prompt, max_tokens=0, echo=True, logprobs=1).choices
    actual = choice.logprobs
    assert choice.text == "".join(actual.tokens) == ROW["text"]
    assert actual.token_logprobs == pytest.approx([None, *ROW["logprobs"]], abs=0.05)
    assert all(map(choice.text.startswith, actual.tokens, actual.text_offset, strict=False))


def test_token_id_prompt_matches_text_prompt(create_completion):
    replies = [
        create_completion(prompt=p, seed=1, echo=True).choices[0] for p in (ROW["ids"], ROW["text"])
    ]
    assert replies[0] == replies[1]
    assert replies[0].text.startswith(ROW["text"])


def test_logit_bias_forces_the_biased_token(create_completion):
    assert (
        create_completion(prompt="so", max_tokens=2, logit_bias={"6": 100}).choices[0].text
        == " the the"
    )


@pytest.mark.parametrize("extra", [{}, {"temperature": 0, "do_sample": False}])
def test_mikupad_default_request_streams_tokens_with_logprobs(reference_server, extra):
    url, headers = f"{reference_server.url}/v1/completions", {"Authorization": "Bearer "}
    *events, done = requests.post(url, json=MIKUPAD | extra, headers=headers).content.split(
        b"\n\n"
    )[:-1]
    choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events[:-1]]
    assert (done, len(choices)) == (b"data: [DONE]", 1024)
    assert not choices[0]["text"].startswith(" ")
    for choice in choices:
        (top_logprobs,) = choice["logprobs"]["top_logprobs"]
        assert choice["logprobs"]["tokens"] == [choice["text"]]
        assert choice["text"] in top_logprobs
        assert "▁" not in "".join(top_logprobs)


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": 3},
        {"suffix": "x", "echo": True},
        {"best_of": 3},
        {"grammar": "x"},
        {"prompt": [1000]},
    ],
    ids=str,
)
def test_unsupported_option_is_rejected_by_name(create_completion, option):
    with pytest.raises(openai.BadRequestError, match=next(iter(option))) as error_info:
        create_completion(prompt="so", extra_body=option)
    assert error_info.value.type == "invalid_request_error"


def test_unknown_model_raises_not_found_error(create_completion):
    with pytest.raises(openai.NotFoundError, match="lstm_holmes"):
        create_completion(prompt="so", model="gpt")


def test_echoed_records_count_for_each_choice(client):
    with pytest.raises(openai.APIStatusError, match="limit 'records'"):
        client.completions.create(
            model="", prompt="it was so " * 2000, echo=True, logprobs=5, n=64, max_tokens=0
        )


def test_end_token_has_a_logprob_entry(create_completion, fast):
    (end,) = fast.registry.get_model("lstm_austen").tokenizer.end_ids
    options = {"max_tokens": 1, "echo": True, "logprobs": 1, "logit_bias": {str(end): 100}}
    (choice,) = create_completion(prompt=ROW["ids"], **options).choices
    assert (choice.text, choice.finish_reason) == (ROW["text"], "stop")
    assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(ROW["logprobs"], abs=0.05)
    assert choice.logprobs.tokens[-1] == ""


@pytest.mark.parametrize("model", ["lstm_austen", "lstm_austen:1,lstm:1"])
def test_unmatched_stop_string_does_not_change_the_response(create_completion, model):
    options = {"model": model, "prompt": "it was", "seed": 1, "logprobs": 2, "max_tokens": 8}
    (plain,) = create_completion(**options).choices
    tokens = plain.logprobs.tokens
    stops = [tokens[1][1:] + tokens[2] + "§", tokens[-1] + "§"]
    assert create_completion(stop=stops, **options).choices == [plain]


@pytest.mark.parametrize("spaces", [" ", "  ", "\xa0"])
def test_trailing_spaces_are_healed_and_scored_once(server, spaces):
    def get_choice(prompt, **options):
        fields = {"prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0} | options
        return requests.post(f"{server.url}/v1/completions", json=fields).json()["choices"][0]

    actual, plain = get_choice("It was" + spaces, max_tokens=3), get_choice("It was", max_tokens=3)
    assert actual["text"] == "".join(actual["logprobs"]["tokens"])
    assert actual["text"] == plain["text"].replace("was ", "was" + spaces, 1)
    assert actual["logprobs"]["token_logprobs"] == plain["logprobs"]["token_logprobs"]


def test_a_seed_of_minus_one_is_random(create_completion):
    assert len({create_completion(prompt="it was", seed=-1).choices[0].text for _ in range(3)}) > 1


def test_include_obfuscation_false_is_accepted(create_completion):
    options = {"prompt": "it was", "seed": 1}
    chunks = create_completion(
        stream=True, stream_options={"include_obfuscation": False}, **options
    )
    assert (
        "".join(c.choices[0].text for c in chunks) == create_completion(**options).choices[0].text
    )
