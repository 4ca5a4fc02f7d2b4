from lastword.cli import app

app(prog_name="lastword")
