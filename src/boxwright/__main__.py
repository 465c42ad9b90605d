from boxwright.cli import program

program()
