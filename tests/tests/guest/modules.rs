//! Names in a kernel module, before and after it is loaded again.

use anyhow::Result;
use tests::folded::Folded;

use crate::{kernels, on_each};

/// The disk's driver is a module.
const RELOAD: &str = r#"
cat > /tmp/reload <<'END'
read_as() {
    ln -s /bin/busybox /tmp/$1
    (exec -a dd /tmp/$1 if=/dev/vda of=/dev/null bs=4k count=4000 iflag=direct)
}
read_as before
rmmod virtio_blk; rmmod test_pmu
insmod /modules/*virtio_blk.ko
until [ -e /dev/vda ]; do sleep 0.1; done
read_as after
END
profiler-agent snapshot --trace off --frequency 499 --format folded -o stacks -- sh -e /tmp/reload
"#;

#[test]
fn a_module_has_its_own_names_also_when_it_is_loaded_during_a_snapshot() -> Result<()> {
    on_each(kernels(0), RELOAD, |outcome| {
        for name in ["before", "after"] {
            let profile = Folded(outcome.text("stacks")?);
            let own = |stack: &str| stack.starts_with(name);
            let queued = profile.count(|stack| own(stack) && stack.contains(";virtio_queue_rq"));
            let unnamed = profile.count(|stack| own(stack) && stack.contains("[kernel]"));
            assert!(queued > 0 && unnamed == 0, "{name}:{profile}");
        }
        Ok(())
    })
}
