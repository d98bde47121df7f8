from tests.server.stress import count_resources, run_stress_test
from tests.serving import Server


def test_faulty_clients_corrupt_no_output_and_leak_no_resources():
    with Server() as server:
        before = count_resources(server)
        assert run_stress_test(server, seconds=3, socket_count=150, writer_count=30) >= 30
        assert count_resources(server) == before
        assert "Traceback" not in server.log
