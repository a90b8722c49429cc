"""`python -m einsmith`"""

from einsmith._cli import main

main()
