from adjudge.cli.app import main

main()
