from sluiceway.cli.main import main

main()
