//! Jobs of nearby sizes that share a plan, in an operation of a user's own.

use kernelyard::{KernelFile, Result, Runtime};

use crate::support::{assert_has, frozen, message};

/// Its kernel writes the `n` that it was given.
fn count(buckets: &str, keys: &str) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'count'\nbuckets = {buckets}
        args = [{{ name = 'out', access = 'write', type = 'u32', shape = ['n'] }}]
        [[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true\n{keys}"
    );
    KernelFile::from_text("count.toml", &toml).function("f", "1", |call| {
        let n = call.integer("n")?;
        call.output::<u32>("out")?.fill(n);
        Ok(())
    })
}

fn with_buckets_of_eight(keys: &str) -> Runtime {
    let rt = frozen("cpu");
    rt.register(count("{ n = 'ceil_div(n, 8) * 8' }", keys)).unwrap();
    rt
}

fn run(rt: &Runtime, n: usize) -> Result<Vec<u32>> {
    rt.job("count").arg("n", n).call()?.tensor("out")?.read()
}

#[test]
fn a_bucket_is_one_problem_only_if_its_kernels_take_any_shape() {
    for (keys, problems) in [("any_shape = true", 2), ("", 16)] {
        let rt = with_buckets_of_eight(keys);
        (1..=16).for_each(|n| assert_eq!(run(&rt, n).unwrap(), vec![n as u32; n]));
        assert_eq!(rt.statistics().unwrap().problems, problems);
    }
}

#[test]
fn an_operation_that_needs_real_data_is_planned_at_each_size() {
    let toml = "[operation]\nname = 'clear'\nbuckets = { n = 8 }
        args = [{ name = 'x', access = 'read_write', type = 'u32', shape = ['n'], data = 'real' }]
        [[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true\nany_shape = true";
    let rt = frozen("cpu");
    rt.register(KernelFile::from_text("clear.toml", toml).function("f", "1", |_| Ok(()))).unwrap();
    for n in 1..=3 {
        rt.job("clear").arg("x", &rt.zeros::<u32>([n]).unwrap()).submit().unwrap().wait().unwrap();
    }
    assert_eq!(rt.statistics().unwrap().problems, 3);
}

#[test]
fn a_kernels_conditions_apply_to_the_job_and_not_to_its_bucket() {
    let rt = with_buckets_of_eight("any_shape = true\nwhen = ['n != 5 and n != 16']");
    assert_has(&message(run(&rt, 5)), &["n = 5"]);
    for n in [4, 6, 8, 15] {
        assert_eq!(run(&rt, n).unwrap(), vec![n as u32; n]);
    }
}

#[test]
fn a_bucket_of_no_dimension_is_an_error() {
    let refusal = message(frozen("cpu").register(count("{ m = 8 }", "")));
    assert_has(&refusal, &["count.toml:3", "there is no dimension `m`"]);
}
