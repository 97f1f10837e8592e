//! Names in a kernel module, before and after it is loaded again elsewhere.

use anyhow::Result;
use tests::folded::Folded;

use crate::on_every_kernel;

/// The disk's driver is a module.
const RELOAD: &str = r#"
cat > /tmp/reload <<'END'
read_as() {
    grep virtio_blk /proc/modules >> places
    ln -s /bin/busybox /tmp/$1
    (exec -a dd /tmp/$1 if=/dev/vda of=/dev/null bs=4k count=4000 iflag=direct)
}
read_as before
# So that the agent has read the first place's symbols.
sleep 1
rmmod virtio_blk; rmmod test_pmu
insmod /modules/*virtio_blk.ko
until [ -e /dev/vda ]; do sleep 0.1; done
read_as after
END
profiler-agent snapshot --trace off --frequency 499 --format folded -o stacks -- sh -e /tmp/reload
"#;

#[test]
fn a_module_has_its_own_names_wherever_it_is_loaded() -> Result<()> {
    on_every_kernel(RELOAD, |outcome| {
        println!("{}", outcome.text("places")?);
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
