import tunery


def test_a_callback_gets_the_latest_evaluation_also_after_a_resume(job):
    seen = {}

    def note(step):
        seen[step.number] = step.evaluated_at, step.evaluation
        return {2: "stop", 3: "evaluate"}.get(step.number)

    evaluation = {"data": job["data"], "every": 5, "samples": 0}
    run = tunery.resume(tunery.train(**job, steps=5, eval=evaluation, callbacks=[note]), callbacks=[note])
    logged = {event["step"]: event["metrics"] for event in run.metrics if event["event"] == "eval"}
    assert seen == {number: (at, logged[at]) for number, at in enumerate([0, 0, 0, 3, 5], 1)}


def test_without_a_set_there_are_no_results(job):
    seen = []
    tunery.train(**job, steps=1, callbacks=[seen.append])
    assert (seen[0].evaluation, seen[0].evaluated_at) == ({}, None)
