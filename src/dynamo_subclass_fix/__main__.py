import sys

from dynamo_subclass_fix.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
