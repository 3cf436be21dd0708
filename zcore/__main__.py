import sys

from zcore._cli import main

sys.exit(main())
