from pathlib import Path

oracle_path = Path(__file__).with_name("oracle.py")
PROJECTS = Path(__file__).parent.parent / "projects"
