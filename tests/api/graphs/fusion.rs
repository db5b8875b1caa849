//! Each kind of group is found, and its fused kernels are proven and give what the jobs give.

use kernelyard::{
    Constraints, DType, Graph, KernelDescriptor, KernelFile, Mode, Problem, Result, Runtime,
    Target, Tensor, Value,
};

use super::{call, out, record};
use crate::support::{assert_has, frozen, gpus, on, signed, until, values};

/// Makes constants of one type.
struct Block<'a>(&'a Runtime, DType);

/// The shape of a function's input, the operations of its one group, and the function.
struct Case(&'static [usize], &'static str, fn(&Block<'_>, &Tensor) -> Result<Vec<Tensor>>);

impl Block<'_> {
    fn constant(&self, shape: &[usize], seed: u64) -> Result<Tensor> {
        let bytes = |value: f32| match self.1 {
            DType::BF16 => kernelyard::bf16::from_f32(value).to_le_bytes().to_vec(),
            DType::F16 => kernelyard::f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let values = signed(shape.iter().product(), seed);
        self.0.tensor_from_bytes(shape, self.1, &Vec::from_iter(values.into_iter().flat_map(bytes)))
    }

    fn unary(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        out(self.0.job(name).arg("x", x))
    }

    fn binary(&self, name: &str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        out(self.0.job(name).arg("a", a).arg("b", b))
    }

    fn norm(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let row = |seed| self.constant(&x.shape()[1..], seed);
        let (job, weight, bias) = (self.0.job(name).arg("x", x), row(2)?, row(3)?);
        let job = job.arg("weight", &weight);
        out(if name == "layer_norm" { job.arg("bias", &bias) } else { job })
    }

    fn linear(&self, x: &Tensor, lines: usize, seed: u64) -> Result<Tensor> {
        let matrix = self.constant(&[lines, x.shape()[1]], seed)?;
        self.0.job("matmul").arg("a", x).arg("b", &matrix).arg("b_t", true).call()?.tensor("c")
    }
}

const CHAIN: Case = Case(&[7, 13], "mul+silu+add+scale", |it, x| {
    let product = it.binary("mul", x, &it.constant(&[13, 7], 1)?.permute([1, 0])?)?;
    let sum = it.binary("add", &it.unary("silu", &product)?, &it.constant(&[13], 2)?)?;
    Ok(vec![out(it.0.job("scale").arg("x", &sum).arg("factor", -1.5))?, product])
});

/// Its second job splits an axis, and reads a view that cannot be joined again.
const SPLIT_AXIS: Case = Case(&[5, 6], "silu+mul+relu", |it, x| {
    let halves = it.unary("silu", x)?.reshape([5, 2, 3])?;
    let product = it.binary("mul", &halves, &it.constant(&[2, 1], 1)?)?;
    Ok(vec![it.unary("relu", &product.reshape([5, 6])?)?])
});

const AROUND_A_NORM: Case = Case(&[5, 44], "add+rms_norm+mul", |it, x| {
    let sum = it.binary("add", x, &it.constant(&[5, 44], 1)?)?;
    Ok(vec![it.binary("mul", &it.norm("rms_norm", &sum)?, &it.constant(&[5, 1], 4)?)?, sum])
});

const BEFORE_A_SOFTMAX: Case = Case(&[6, 301], "scale+add+softmax", |it, x| {
    let scaled = out(it.0.job("scale").arg("x", x).arg("factor", 3.0))?;
    Ok(vec![it.unary("softmax", &it.binary("add", &scaled, &it.constant(&[301], 1)?)?)?])
});

const AROUND_A_SUM: Case = Case(&[9, 50], "mul+sum_rows+tanh", |it, x| {
    let product = it.binary("mul", x, &it.constant(&[9, 50], 1)?)?;
    Ok(vec![it.unary("tanh", &it.unary("sum_rows", &product)?)?])
});

const EPILOGUE: Case = Case(&[67, 23], "matmul+add+silu", |it, x| {
    let sum = it.binary("add", &it.linear(x, 76, 1)?, &it.constant(&[76], 2)?)?;
    Ok(vec![it.unary("silu", &sum)?])
});

const ROUNDED: Case = Case(&[67, 300], "matmul+cast", |it, x| {
    Ok(vec![out(it.0.job("cast").arg("x", &it.linear(x, 76, 1)?).arg("U", DType::BF16))?])
});

const PROJECTIONS: Case = Case(&[3, 52], "layer_norm+matmul+matmul+matmul", |it, x| {
    let normed = it.norm("layer_norm", x)?;
    [(21, 4), (7, 5), (8, 6)]
        .map(|(lines, seed)| it.linear(&normed, lines, seed))
        .into_iter()
        .collect()
});

const GATE: Case = Case(&[1, 136], "rms_norm+matmul+matmul+silu+mul", |it, x| {
    let normed = it.norm("rms_norm", x)?;
    let (gate, up) = (it.linear(&normed, 45, 4)?, it.linear(&normed, 45, 5)?);
    Ok(vec![it.binary("mul", &it.unary("silu", &gate)?, &up)?])
});

impl Case {
    fn record(&self, block: &Block<'_>) -> (Graph, Tensor) {
        let (x, recording) = (block.constant(self.0, 9).unwrap(), block.0.record("case").unwrap());
        let outputs = self.2(block, &recording.tensor("x", &x).unwrap()).unwrap();
        let named = Vec::from_iter(["a", "b", "c"].into_iter().zip(&outputs));
        (recording.finish(&named).unwrap(), x)
    }

    /// Has each fused kernel serve, which it may only once it is proven. With `only`, a software
    /// driver runs just that one, since each proof takes seconds there.
    fn assert_fused(&self, device: &str, dtype: DType, only: Option<&str>) {
        let cpu = frozen("cpu");
        let block = Block(&cpu, dtype);
        let expected = self.2(&block, &block.constant(self.0, 9).unwrap()).unwrap();

        let rt = frozen(device);
        let steps = self.record(&Block(&rt, dtype)).0.explain().unwrap();
        assert_eq!(Vec::from_iter(steps.iter().map(|it| it.operations.join("+"))), [self.1]);
        let (operation, _) = steps[0].problem.split_once(' ').unwrap();
        let only = only.filter(|_| rt.devices()[0].kind == kernelyard::DeviceKind::SoftwareGpu);
        let kernels = rt.kernels().named(operation).list();
        let is_rival = |it: &&KernelDescriptor| {
            !it.name().starts_with("unfused")
                && it.targets().contains(&Target::Gpu) == (device != "cpu")
        };
        let rivals = kernels.iter().filter(is_rival).map(|it| it.name());
        let mut served = Vec::new();
        for name in rivals.filter(|&name| only.is_none_or(|only| only == name)) {
            let rule = Constraints::new().kernels([name]).only_for(operation, &[]);
            let rt = on(device).mode(Mode::Frozen).constrain(rule).build().unwrap();
            let (graph, x) = self.record(&Block(&rt, dtype));
            let outputs = graph.replay().arg("x", &x).call().unwrap();
            let steps = graph.explain().unwrap();
            if steps[0].selection.chosen.kernel != name {
                continue;
            }
            let place = format!("{} in {dtype} by `{name}` on {device}", self.1);
            for ((_, ours), theirs) in outputs.iter().zip(&expected) {
                let share = if theirs.dtype() == DType::F32 { 1e-5 } else { 2e-2 };
                let (ours, theirs) = (values(ours), values(theirs));
                let size = theirs.iter().fold(0.0f64, |size, it| size.max(it.abs()));
                let limit = size * share;
                assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= limit), "{place}");
            }
            served.push(name);
        }
        assert!(!served.is_empty(), "{}", steps[0]);
    }

    /// Types and devices are paired off on software drivers, and all are tried on a real GPU.
    fn assert_fused_on_gpus(&self, only: Option<&str>) {
        for (turn, device) in gpus().into_iter().enumerate() {
            let types = [DType::F32, DType::BF16, DType::F16];
            let is_software =
                frozen(device).devices()[0].kind == kernelyard::DeviceKind::SoftwareGpu;
            for dtype in if is_software { &types[turn % 2..][..1] } else { &types[..] } {
                self.assert_fused(device, *dtype, only);
            }
        }
    }
}

#[test]
fn a_chain_of_formulas_with_views_and_broadcasts() {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        CHAIN.assert_fused("cpu", dtype, None);
    }
    CHAIN.assert_fused_on_gpus(None);
}

#[test]
fn a_chain_in_which_one_job_splits_an_axis() {
    SPLIT_AXIS.assert_fused("cpu", DType::F32, None);
    SPLIT_AXIS.assert_fused_on_gpus(None);
}

#[test]
fn formulas_around_a_norm() {
    AROUND_A_NORM.assert_fused_on_gpus(None);
}

#[test]
fn formulas_before_a_softmax() {
    BEFORE_A_SOFTMAX.assert_fused_on_gpus(None);
}

#[test]
fn formulas_around_a_reduction() {
    AROUND_A_SUM.assert_fused_on_gpus(None);
}

#[test]
fn the_epilogue_of_a_product() {
    EPILOGUE.assert_fused_on_gpus(Some("split"));
}

#[test]
fn a_formula_between_a_product_and_a_norm_joins_the_product_only_if_that_is_thin() {
    let residual = |it: &Block<'_>, x: &Tensor| {
        Ok(vec![it.norm("layer_norm", &it.binary("add", &it.linear(x, 24, 1)?, x)?)?])
    };
    for rt in gpus().iter().map(|device| frozen(device)) {
        let groups = |shape| {
            let graph = Case(shape, "", residual).record(&Block(&rt, DType::F32)).0;
            Vec::from_iter(graph.explain().unwrap().iter().map(|it| it.operations.join("+")))
        };
        assert_eq!(groups(&[2, 24]), ["matmul+add", "layer_norm"]);
        assert_eq!(groups(&[67, 24]), ["matmul", "add+layer_norm"]);
    }
}

#[test]
fn a_norm_before_thin_products_that_share_it() {
    PROJECTIONS.assert_fused_on_gpus(None);
    GATE.assert_fused_on_gpus(None);
}

/// A replay that was made for a GPU may yet be placed on the CPU.
#[test]
fn the_cpu_runs_a_group_that_is_fused_only_for_gpus() {
    let rt = on("cpu").devices(["cpu", "gpu"]).mode(Mode::Frozen).build().unwrap();
    for case in [AROUND_A_NORM, BEFORE_A_SOFTMAX, AROUND_A_SUM, EPILOGUE, PROJECTIONS, GATE] {
        let steps = case.record(&Block(&rt, DType::F32)).0.explain().unwrap();
        let mut words = steps[0].problem.split(' ');
        let operation = rt.operation(words.next().unwrap()).unwrap();
        let given = words.map(|word| word.split_once('=').unwrap());
        let given = given.map(|(name, value)| (name, value.parse::<Value>().unwrap()));
        let problem = Problem::new(&operation, given).unwrap();
        let [on_cpu, on_gpu] = ["cpu", "gpu"].map(|device| {
            let (data, rule) =
                (rt.seeded_job(&problem, 1).unwrap(), Constraints::new().devices([device]));
            data.job().constrain(&rule).submit().unwrap();
            let written = operation.tensors().iter().filter(|arg| arg.name.contains("out"));
            Vec::from_iter(written.flat_map(|arg| values(data.tensor(&arg.name).unwrap())))
        });
        assert!(on_cpu.iter().any(|&it| it != 0.0), "{}", case.1);
        assert!(on_cpu.iter().zip(&on_gpu).all(|(a, b)| (a - b).abs() < 1e-3), "{}", case.1);
    }
}

#[test]
fn a_product_that_is_then_rounded_is_proven() {
    ROUNDED.assert_fused(gpus()[0], DType::F32, Some("tiled"));
}

#[test]
fn a_formula_keeps_its_numbers_when_it_is_fused() {
    let rt = frozen("cpu");
    let toml = "[operation]\nname = 'twice'
        args = [{ name = 'f', access = 'read', type = 'f32', shape = ['..n'] }, { name = 'out', access = 'write', type = 'f32', shape = ['..n'] }]
        [elementwise]\nout = '2.f * f'";
    rt.register(KernelFile::from_text("twice.toml", toml)).unwrap();
    let twice = |x: &Tensor| out(rt.job("twice").arg("f", x));
    let graph = record(&rt, &rt.zeros::<f32>([3]).unwrap(), |x, _| twice(&twice(x)?)).unwrap();
    assert_eq!(graph.explain().unwrap()[0].jobs, [1, 2]);
}

#[test]
fn jobs_form_no_group_if_a_symbol_decides_how_they_fit() {
    let rt = frozen("cpu");
    let x = rt.zeros::<f32>([5]).unwrap();
    let relu = |x: &Tensor| out(rt.job("relu").arg("x", x));
    // At the recorded length this view is the whole value, and at 1 it repeats one element.
    let repeated = record(&rt, &x, |x, n| relu(&relu(x)?.narrow(0, 0, n * 5)?.broadcast_to([5])?));
    let sized = record(&rt, &x, |x, n| {
        let y = rt.zeros::<f32>([5])?;
        rt.job("relu").arg("x", x).arg("n", n * 5).arg("out", &y).submit().and(relu(&y))
    });
    for graph in [repeated, sized] {
        assert!(graph.unwrap().explain().unwrap().iter().all(|step| step.jobs.len() == 1));
    }
}

#[test]
fn a_group_is_fused_once_that_is_proven_and_faster() {
    let rt = on("cpu").budget(1.0).build().unwrap();
    let values = signed(1 << 16, 1);
    let x = rt.tensor([values.len()], &values).unwrap();
    let graph = record(&rt, &x, |x, n| {
        (0..10).try_fold(x.clone(), |x, _| out(rt.job("scale").arg("x", &x).arg("factor", n)))
    })
    .unwrap();
    assert_eq!(graph.explain().unwrap()[0].members.len(), 10);
    until("the group is fused", || {
        let y = call(&graph, &x, 2).unwrap().read::<f32>().unwrap();
        assert!(y.iter().zip(&values).all(|(y, x)| *y == 1024.0 * x));
        graph.explain().unwrap()[0].saved.is_some()
    });
    assert_has(&graph.explain().unwrap()[0].to_string(), &["1+2+3+", "scale+scale", "; saves "]);

    let folder = tempfile::tempdir().unwrap();
    rt.start_trace();
    call(&graph, &x, 2).unwrap().read::<f32>().unwrap();
    rt.finish_trace(folder.path().join("trace.json")).unwrap();
    let trace = std::fs::read_to_string(folder.path().join("trace.json")).unwrap();
    assert_has(&trace, &["kernelyard.fused.scale.scale", "saved_seconds"]);
}

#[test]
fn the_cpu_fuses_a_chain_that_an_idle_gpu_would_fuse_with_its_norm() {
    let stays_on_cpu = Constraints::new().devices(["cpu"]).only_for("gather", &[]);
    let rt = on("cpu").devices(["cpu", "gpu"]).mode(Mode::Frozen).constrain(stays_on_cpu);
    let rt = rt.build().unwrap();
    let (block, rows) = (Block(&rt, DType::F32), rt.tensor([2], &[2u32, 0]).unwrap());
    let x = block.constant(&[3, 20], 1).unwrap();
    let body = |x: &Tensor| {
        let picked = out(rt.job("gather").arg("table", x).arg("indices", &rows))?;
        block.unary("relu", &block.unary("tanh", &block.unary("rms_norm", &picked)?)?)
    };
    let graph = record(&rt, &x, |x, _| body(x)).unwrap();
    let groups = || Vec::from_iter(graph.explain().unwrap().iter().map(|it| it.jobs.len()));
    assert_eq!(groups(), [1, 3]);
    let expected = values(&body(&x).unwrap());
    for _ in 0..2 {
        let ours = values(&call(&graph, &x, 0).unwrap());
        assert!(ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5));
        assert_eq!(groups(), [1, 1, 2]);
    }
}
