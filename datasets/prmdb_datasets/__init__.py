"""Demo models, and seeded generators of databases of any size for them.

Each module has `MODEL`, the path of its model file, and `generate(path, …, seed=0)`, which writes a new DuckDB file
with primary and foreign keys and values drawn from that model:

    import prmdb
    from prmdb_datasets import printers

    printers.generate("office.duckdb", rooms=5000, printers=10, computers=40, seen=0.1, seed=7)
    prmdb.open(printers.MODEL, db="office.duckdb").query("Power.live")
"""

from prmdb_datasets import battalion, diagnosis, grades, league, printers, university

__all__ = ["battalion", "diagnosis", "grades", "league", "printers", "university"]
