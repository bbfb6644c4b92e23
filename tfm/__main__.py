from tfm.cli import app

app(prog_name="tfm")
