"""Runs and workers draw numbers of their own."""

WEIGHT = "import warmfuse as wf; print(wf.nn.Linear(4, 1).weight.tolist())"
JOB = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "7"}


def test_runs_without_a_seed_differ_unless_they_are_ranks_of_one_job(run_python):
    assert run_python(WEIGHT) != run_python(WEIGHT)
    first, second = (run_python(WEIGHT, OMPI_COMM_WORLD_RANK=rank, **JOB) for rank in "01")
    assert first == second != run_python(WEIGHT, **JOB | {"PMIX_NAMESPACE": "8"})


def test_workers_draw_other_numbers_however_they_are_started(run_python):
    script = """
        import multiprocessing, warmfuse as wf
        draws = [wf.rand(4).tolist()]
        for method in ("fork", "fork", "spawn", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                draws.append(pool.apply(eval, ("__import__('warmfuse').rand(4).tolist()",)))
        print(len(set(map(tuple, draws))))
    """
    assert run_python(script, options=("-W", "ignore::DeprecationWarning"), **JOB) == "5\n"
