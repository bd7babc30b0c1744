from gitmd.job.repeats import Repeats


def test_a_task_gets_anothers_answer_only_if_all_that_they_said_is_the_same():
    repeats, worked_out = Repeats(), []

    def launch(gpu, state=1, token="t"):
        asked = []

        def ask(**question):
            asked.append(question)
            return {"env": [gpu]} if "env" in question else {"private": ["1"]}

        def work_out(ask):
            worked_out.append(gpu)
            return {"set": ask(env=["GPU"])["env"] + ask(private=["folder"])["private"]}

        assert repeats.answer(state, {"token": [token]}, ask, work_out) == {"set": [gpu, "1"]}
        assert asked == [{"env": ["GPU"]}, {"private": ["folder"]}]

    for gpu in "0101":
        launch(gpu)
    assert worked_out == ["0", "1"]
    launch("0", state=2)
    launch("0", token="u")
    assert worked_out == ["0", "1", "0", "0"]
