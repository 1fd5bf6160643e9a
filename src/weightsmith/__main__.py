from weightsmith.cli import run

run()
