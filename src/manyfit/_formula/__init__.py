from manyfit._entry.dense import diagnose
formula=None
