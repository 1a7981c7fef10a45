import re

from benchmarks import loader


def test_the_benchmark_fills_its_tables(folder, capsys, monkeypatch):
    monkeypatch.setattr(loader, "PHONE_SIZE", (400, 300))
    loader.decoding(folder / "val", rounds=1, large=2)
    loader.hashing(folder / "val", count=300)
    rows = re.findall(r"^\| ([^|]+)(?: \| -?[\d.,]+)+ \|$", capsys.readouterr().out, re.M)
    assert [row.split()[0] for row in rows] == ["val", "Ours", "Enlarged", "The", "300"]
