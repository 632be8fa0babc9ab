import duckdb
import pytest

from sluiceway.evals import export as parquet
from sluiceway.store.errors import SluicewayError
from tests.evals.recording import call, record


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
