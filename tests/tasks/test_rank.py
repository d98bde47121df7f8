import pytest
import requests

CANDIDATE = {"text": "He left.", "logprob": -4, "token_count": 3}


def test_rank_route_agrees_with_rank_option(server):
    fields = {"prompt": "It was", "samples": 5, "n": 12, "seed": 1, "alternatives": 1}
    plain, ranked = (
        requests.post(f"{server.url}/predict", json=fields | {"rank": rank}).json()
        for rank in (False, True)
    )
    candidates = []
    for index, text in enumerate(plain["predictions"]):
        logprobs = [token["logprob"] for token in plain["tokens"] if token["sample"] == index]
        candidates.append({"text": text, "logprob": sum(logprobs), "token_count": len(logprobs)})
    body = {"prompt": "It was", "candidates": [*candidates, CANDIDATE | {"text": " ..."}]}
    assert requests.post(f"{server.url}/rank", json=body).json() == {"ranking": ranked["ranking"]}


@pytest.mark.parametrize(
    "candidates",
    [[], [CANDIDATE] * 33, [{"text": "a"}], [CANDIDATE | {"text": "a" * 10_001}]],
)
def test_rank_route_rejects_invalid_candidates(server, candidates):
    reply = requests.post(f"{server.url}/rank", json={"candidates": candidates})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "candidates")
