from raydec.cli.main import main

main()
