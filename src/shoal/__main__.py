import sys

from shoal.cli import command_line

sys.exit(command_line())
