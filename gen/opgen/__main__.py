from opgen.cli import app

app(prog_name="opgen")
