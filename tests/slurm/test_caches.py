def test_the_flag_alone_keeps_bytecode_for_a_step_and_a_batch_scripts_python(user):
    user.env.pop("PYTHONDONTWRITEBYTECODE", None)
    (user.folder / "library").mkdir()
    user.write("library/__pycache__", "")  # not even root can write into this
    user.write("library/__init__.py", "".join(f"def f{n}(x): return [x + {n}]\n" for n in range(20000)))
    user.write("main.py", "import library\nprint(library.f7(1))\n")
    first = user.run("srun", "--gitm=on", "python", "main.py")
    assert first.stdout == "[8]\n" and "compile-cache" not in first.stderr
    log = user.sbatch("python main.py", "--gitm=on")[1]
    assert log.startswith("[8]\n") and "nothing applied but compile-cache" in log and "Python spent" in log
