from lorakeet.cli import app

app(prog_name="lorakeet")
