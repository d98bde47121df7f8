import requests


def test_sentences_route_returns_code_point_offsets(server):
    texts = ["😀 Prof. Bell left. “Who?” she said", "终于到了。他笑了。", "*Go.*", ""]
    reply = requests.post(f"{server.url}/sentences", json={"texts": texts})
    assert reply.json() == {"ends": [[18], [5, 9], [5], []]}


def test_sentences_route_rejects_long_text(server):
    reply = requests.post(f"{server.url}/sentences", json={"texts": ["." * 2001]})
    assert reply.status_code == 400
    assert "2000" in reply.json()["error"]["message"]
