from weightsmith.cli import start

start()
