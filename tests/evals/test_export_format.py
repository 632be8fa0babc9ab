import duckdb
import pytest

from sluiceway.evals import export as parquet
from sluiceway.store.errors import SluicewayError
from tests.evals.recording import call, record, record_run


async def test_a_folder_that_a_newer_version_exported_is_left_alone(store, tmp_path, monkeypatch):
    async def export():
        return await parquet.export(store.warehouse, tmp_path / "out", ["calls"], parquet.Scope())

    await record(store, call("r1"))
    await export()
    [file] = (tmp_path / "out").rglob("*.parquet")
    with duckdb.connect() as duck:
        marks = duck.execute("SELECT key, value FROM parquet_kv_metadata(?)", [str(file)]).fetchall()
    assert marks == [(b"sluiceway_format", b"1")]
    file.write_text("cut short")
    with monkeypatch.context() as newer:
        newer.setattr(parquet, "FORMAT", 2)
        assert await export() == {"calls": 1}
    written = file.read_bytes()

    with pytest.raises(SluicewayError, match=r"newer Sluiceway \(format 2"):
        await export()
    assert file.read_bytes() == written


async def test_exported_content_is_for_its_owner_alone(store, tmp_path):
    await record_run(store, "r1", ["a"])

    await parquet.export(store.warehouse, tmp_path / "out", ["snapshots"], parquet.Scope())

    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "out").rglob("*.parquet")] == [0o600]
