import re

from tests.rig import run


def test_the_demo_finds_each_fault_blames_its_sensor_and_ends_by_itself(tmp_path):
    result = run("demo", "--seconds", 1, cwd=tmp_path, env={"LATENTWATCH_REDIS_URL": "unused"})
    assert result.returncode == 0, result.stderr
    assert "The threshold moves" in result.stdout
    found = re.findall(r"pump-\d, [a-z ]+? +100 +(\d+) +(\w+)", result.stdout)
    assert [sensor for _, sensor in found] == ["vibration", "pressure", "temperature"]
    assert all(int(flagged) > 80 for flagged, _ in found)
    assert int(re.search(r"just repaired +3,700 +(\d+)", result.stdout)[1]) < 90
    assert not list(tmp_path.iterdir())
