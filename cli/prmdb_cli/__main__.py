from prmdb_cli.main import main

main()
