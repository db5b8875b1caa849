//! A submit that fails, which no kernel that passes its checks can bring about.

use super::batch::Work;
use super::*;
use crate::host::HostBuffer;
use crate::message::{Action, Operand, Part, TaskId};

#[test]
fn a_submit_that_fails_fails_all_twenty_of_its_orders_and_leaves_no_old_data() {
    let mut gpu = Gpu::open(adapters(true).remove(0), None).unwrap();
    let mut ids = slotmap::SlotMap::<TensorId, ()>::with_key();
    let [old, new] = [(); 2].map(|()| Operand {
        part: Part { tensor: ids.insert(()), start: 0, len: 64 },
        host: HostBuffer::zeros(64),
    });
    let start = |gpu: &mut Gpu, action| {
        let order =
            Order { task: TaskId::default(), action, timed: false, expected: None, trial: false };
        gpu.start(order).unwrap();
    };
    let finish = |gpu: &mut Gpu| {
        gpu.submit();
        gpu.wait(None).unwrap();
        Vec::from_iter(gpu.poll().unwrap().into_iter().map(|done| done.result.is_ok()))
    };
    let read = Action::Download { from: new.clone(), to: new.host.clone() };
    start(&mut gpu, Action::Poison(old.clone()));
    assert_eq!(finish(&mut gpu), [true]);
    gpu.free(old.part.tensor);

    (0..19).for_each(|_| start(&mut gpu, read.clone()));
    let buffer = gpu.memory.tensor(&new).unwrap();
    let mut launch = gpu.mover.fill(&buffer, 0..4, 0, &mut gpu.memory).unwrap();
    launch.workgroups = [u32::MAX; 3];
    let too_large = Work::Dispatch([launch].into()).into();
    gpu.batch(false).push(TaskId::default(), Ok(too_large), false, None);
    assert_eq!(finish(&mut gpu), [false; 20]);

    start(&mut gpu, read);
    assert_eq!(finish(&mut gpu), [true]);
    assert_eq!(**new.host.load().unwrap(), [0; 64]);
}
