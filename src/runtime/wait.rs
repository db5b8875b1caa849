//! How each blocking call waits for its async twin.

use crate::error::{Error, Result};
use crate::thread::is_own_thread;

pub(super) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    if is_own_thread() {
        return Err(Error::call("a CPU kernel cannot make a blocking call to the runtime"));
    }
    // Inside a tokio task, tokio's channels stop making progress once the task's budget is spent,
    // and a task that blocks never yields to get more.
    pollster::block_on(tokio::task::coop::unconstrained(future))
}
