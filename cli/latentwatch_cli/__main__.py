from latentwatch_cli.main import main

main()
